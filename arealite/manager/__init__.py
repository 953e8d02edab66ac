"""The gserver manager: data order, the staleness ledger, routing and weight updates. It never imports torch."""
