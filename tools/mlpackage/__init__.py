"""Checks ML Program packages against Apple's own op definitions, which coremltools holds."""

import logging

logging.disable(logging.WARNING)  # coremltools warns about each macOS-only module that it lacks
