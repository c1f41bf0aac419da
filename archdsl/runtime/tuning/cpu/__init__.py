"""Ways to run a layer, or a whole net, on the CPU. Each is used only where it measures fastest."""
