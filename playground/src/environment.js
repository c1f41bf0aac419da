export const home = "/playground";
export const environment = { PYTHONPATH: home, XDG_CACHE_HOME: `${home}/cache` };
