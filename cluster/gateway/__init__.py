"""The front door: takes requests, places them on replicas, and moves them when one is lost."""
