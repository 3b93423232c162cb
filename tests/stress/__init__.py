"""The GPU under strain."""

# One function of each family, and one that needs workspace.
FAMILIES = ["lrn", "logsigmoid", "huber_loss", "adder_conv2d_grad_weight", "l1_cdist"]
