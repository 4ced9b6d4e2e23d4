"""Free functions on tensors: boxes, matching, targets, losses and detection."""
