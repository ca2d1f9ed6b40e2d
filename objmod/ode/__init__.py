"""Ordinary differential equations: `filter_odeint`, its default solver, and the way to Diffrax."""
