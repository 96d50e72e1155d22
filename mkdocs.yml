site_name: jax_ops
site_description: Native CPU and CUDA kernels for JAX
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - toc: { permalink: true, toc_depth: 2 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # A page names a package, and shows everything in its `__all__`.
            heading_level: 2
            show_root_toc_entry: false
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: [__call__]
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_", "^__call__$", "!^tree_(un)?flatten$"]

nav:
  - Home: index.md
  - Basics: [installing.md, ops.md, transformations.md, fuse.md, flax.md, quantization.md, integer_models.md, onnx.md, porting.md, examples.md, lidar.md]
  - Ops: [prroi.md, roi_align.md, lsq.md, dropout.md, group_norm.md, octree.md, octree_networks.md, voxels.md]
  - Reference: [reference/ops.md, reference/octree.md, reference/voxels.md, reference/nnx.md, reference/linen.md]
  - Project: [benchmarks.md, gpu.md, architecture.md, call_layer.md, cpu_kernels.md, cuda_kernels.md, building.md]
