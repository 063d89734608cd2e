"""Backbones. Each maps images to `{stride: map}`, and says how photos are resized for it.

A backbone is called on RGB images from 0 to 255, and on each photo's width and height within its
image. It does its own normalisation. Images and maps have their channels last.
"""
