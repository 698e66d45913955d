"""The parts of the method "finetune": trainable forms of packed weights, and the losses against the float model."""
