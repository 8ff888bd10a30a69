"""`embedstream switch`: moves an alias to a collection, once that collection is complete and up to date."""
