"""From logits to tokens: processors, filters and keyed random draws."""
