"""From a user's model, in any form, to one of the three kinds that the engine runs."""
