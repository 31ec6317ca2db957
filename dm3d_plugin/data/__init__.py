"""Data-set readers and their cache, transforms, batches, and augmentation on the device."""
