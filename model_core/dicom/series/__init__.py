"""Group frames into series of axial slices, rank the series and read them as volumes."""
