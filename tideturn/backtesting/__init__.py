"""Running a pipeline's stages over files or tables, with no broker."""
