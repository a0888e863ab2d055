"""What every call is built on: the compiled library, the checks of kinds, and the ops."""
