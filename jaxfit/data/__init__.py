"""From what users pass to checked arrays: columns, labels, masks, slabs and groups."""
