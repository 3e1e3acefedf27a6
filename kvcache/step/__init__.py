"""From one call to its launches: checks, planning, and the choice of attention path."""
