from drynpu import missing as _missing
from drynpu.npu.utilities.collect_env import (
    SystemEnv,
    check_directory_path_readable,
    check_path_owner_consistent,
    get_cann_version,
    get_env_info,
    get_pretty_env_info,
    get_torch_npu_install_path,
    get_torch_npu_version,
    main,
    pretty_str,
)

__getattr__ = _missing.attribute_hook(__name__)

if __name__ == "__main__":
    main()
