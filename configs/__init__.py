"""Config files that ship with the package."""
