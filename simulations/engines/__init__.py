"""Where the apps run: in this process, or through Flower and Ray in processes of their own."""
