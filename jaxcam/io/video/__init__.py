"""Video containers, decoders and encoders."""
