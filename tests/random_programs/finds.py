FINDS = {}
