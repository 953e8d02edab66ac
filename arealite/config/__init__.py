"""Options by topic, their loading and checking, and the help browser. Nothing here imports torch."""
