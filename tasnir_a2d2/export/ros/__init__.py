"""ROS 2 messages and bags, written without ROS."""
