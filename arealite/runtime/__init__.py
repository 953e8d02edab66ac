"""What every process of a run needs: its job, its peers' addresses and its share of the cores."""
