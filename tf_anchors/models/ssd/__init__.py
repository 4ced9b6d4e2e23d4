"""The parts that `ssd_vgg_300.SSDNet` is made of."""
