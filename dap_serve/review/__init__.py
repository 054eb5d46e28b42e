"""The review queue: captured production images, their groups and their labels."""
