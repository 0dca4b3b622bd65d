"""The strategies of each group on one mesh, and their price in seconds and bytes."""
