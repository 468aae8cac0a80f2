"""The folder that `cudnn-guard run` puts first on PYTHONPATH. Whatever is here loads in every Python that starts."""
