"""CSV, JSON and workbooks as people save them: their layout, and the type that each column's spelling means."""
