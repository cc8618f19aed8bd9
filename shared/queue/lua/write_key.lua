-- Stores an API key's terms. It is a script so that a key can be revoked while Redis is full.
return redis.call('HSET', KEYS[1], cjson.decode(ARGV[1]).digest, ARGV[2])
