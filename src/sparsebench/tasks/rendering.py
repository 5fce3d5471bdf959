"""Off-screen rendering of MuJoCo simulators."""

import os
import platform
from ctypes.util import find_library
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.errors import SparsebenchError, format_exception

# Linux's headless backends, in order of preference: software rendering does not depend on a driver.
BACKEND_LIBRARIES = {"osmesa": "OSMesa", "egl": "EGL"}
METAWORLD_CAMERA = "corner2"
LOCOMOTION_CAMERA = "track"
INSTALL_HINT = "install OSMesa (Debian and Ubuntu: apt install libosmesa6), or EGL with a driver"


def _select_backend() -> str | None:
    """Return None to use MuJoCo's own selection: `MUJOCO_GL`, by default CGL on macOS and GLFW on Windows."""
    if platform.system() != "Linux":
        return None
    requested_backend = os.environ.get("MUJOCO_GL", "").lower()
    if requested_backend in BACKEND_LIBRARIES:
        return requested_backend
    for backend, library in BACKEND_LIBRARIES.items():
        if find_library(library):
            return backend
    raise SparsebenchError(f"rendering requires OSMesa or EGL, and neither is installed; {INSTALL_HINT}")


@cache
def _get_gl_context() -> Any:
    """Return the OpenGL context that all cameras of this process share."""
    backend = _select_backend()
    if find_spec("triton"):  # torch imports it lazily, which crashes after Mesa has loaded its own LLVM
        import_module("triton")
    try:
        context = import_module(f"mujoco.{backend}" if backend else "mujoco").GLContext(1, 1)
        context.make_current()
    except Exception as error:
        hint = INSTALL_HINT if backend else "check the OpenGL driver, or select another backend with MUJOCO_GL"
        raise SparsebenchError(
            f"rendering with {backend or 'the default backend'} failed ({format_exception(error)}); {hint}"
        ) from error
    context.free = lambda: None  # the context lives as long as the process, and freeing it at exit prints an error
    return context


class Camera:
    """Renders square RGB images. Shadows, reflections and antialiasing are disabled: they take 90% of the time."""

    def __init__(self, env: Any, size: int) -> None:
        import mujoco

        _get_gl_context().make_current()
        model = env.model
        self.model = model
        self.data = env.data
        self.size = size
        self.render_data = mujoco.MjData(model)
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        self.scene = mujoco.MjvScene(model, maxgeom=1000)
        for flag in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
            self.scene.flags[flag] = 0
        self.options = mujoco.MjvOption()

        # A model that has neither named camera keeps the free camera.
        self.view = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, self.view)
        for attribute, value in (env.mujoco_renderer.default_cam_config or {}).items():
            setattr(self.view, attribute, value)
        camera_names = [model.camera(index).name for index in range(model.ncam)]
        camera_name = next((name for name in (METAWORLD_CAMERA, LOCOMOTION_CAMERA) if name in camera_names), None)
        if camera_name:
            self.view.type = mujoco.mjtCamera.mjCAMERA_FIXED
            self.view.fixedcamid = model.camera(camera_name).id
        self.is_upside_down = camera_name == METAWORLD_CAMERA  # MetaWorld mounts it that way
        if camera_name == METAWORLD_CAMERA:
            # Move it closer, as is usual for pixel tasks (Seo et al., 2022). Otherwise the objects are too small.
            model.camera(camera_name).pos[:] = 0.75, 0.075, 0.7
        self.render_context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def __call__(self) -> Array:
        import mujoco

        # The simulator's derived positions are one step old, or from the previous episode after a reset.
        # Recompute them in a copy, so that rendering does not modify the simulator.
        for field in "qpos", "mocap_pos", "mocap_quat":
            getattr(self.render_data, field)[:] = getattr(self.data, field)
        mujoco.mj_kinematics(self.model, self.render_data)
        mujoco.mj_comPos(self.model, self.render_data)
        mujoco.mj_camlight(self.model, self.render_data)
        all_categories = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.render_data, self.options, None, self.view, all_categories, self.scene)

        image = np.empty((self.size, self.size, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, self.size, self.size)
        # All cameras share one OpenGL context, so select this camera's buffer.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.render_context)
        mujoco.mjr_render(viewport, self.scene, self.render_context)
        mujoco.mjr_readPixels(image, None, viewport, self.render_context)
        # OpenGL returns the bottom row first.
        return image[:, ::-1].copy() if self.is_upside_down else image[::-1].copy()
