"""What ranks share: where the experts are, collectives, agreement and initial weights."""
