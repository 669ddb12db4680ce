"""What both back ends share: options, plans and their cache, descriptors, the disk cache."""
