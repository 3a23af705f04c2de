"""Gymnasium environments with known values, and wrappers that make any one hard or record it."""

import os

import gymnasium as gym

#: A process with another id was forked from this one.
FIRST_PROCESS = os.getpid()

ENVIRONMENTS = {
    "Maintenance-POMDP-v0": "maintenance:MaintenanceEnv",
    "Nonstationary-MDP-v0": "nonstationary:NonstationaryEnv",
    "Confounded-Bandit-v0": "bandit:ConfoundedBanditEnv",
    "Decoupled-POMDP-v0": "decoupled:DecoupledEnv",
    "Maintenance-Sensors-v0": "sensors:SensorsEnv",
    "Inventory-LeadTime-v0": "inventory:InventoryEnv",
    "Treatment-Dropout-v0": "treatment:TreatmentEnv",
    "Tabular-v0": "tabular:TabularEnv",
}

for _name, _path in ENVIRONMENTS.items():
    # Each environment checks its own use, so gym.make need add no wrapper to slow it.
    gym.register(
        _name,
        entry_point=f"opegym_envs.{_path}",
        vector_entry_point=f"opegym_envs.{_path.partition(':')[0]}:make_vector",
        order_enforce=False,
        disable_env_checker=True,
    )
