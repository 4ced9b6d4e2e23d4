"""A reader a file. Each parses one file, and leaves images and splits to `layout`."""
