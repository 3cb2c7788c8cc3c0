"""What submitters and portals are told."""
