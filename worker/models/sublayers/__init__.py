"""The parts that a family is made of. Each knows its sizes and tensor names before any is read."""
