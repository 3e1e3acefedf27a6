"""Where rows lie: contiguous and paged placement, the prefix index and eviction."""
