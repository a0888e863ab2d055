"""Inputs and checks that several folders share."""
