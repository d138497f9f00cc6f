"""`Direct`, for groups too narrow for a matrix unit: plain multiply-adds on filters kept in registers."""
