"""From a user's model, in any form, to one checked `Program`."""
