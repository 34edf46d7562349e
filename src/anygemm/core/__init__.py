"""Errors, settings, device facts and operand formats. Nothing here touches a compiler or a driver."""
