"""Objects kept in memory by list and watch."""
