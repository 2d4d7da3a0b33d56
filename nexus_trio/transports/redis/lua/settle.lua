-- Takes how many entries we hold, a verb, a JSON list of ids, and the verb's values for each id.
-- Returns the ids that are no longer ours, and leaves those alone.

local holding = table.remove(args, 1)
local verb = args[1]
local names, count = cjson.decode(args[2]), 0
local asked, place = {[stream] = names, [requeued] = {}}, {}
if #args > 2 or string.find(args[2], PREFIX[requeued], 1, true) then -- a plain ack needs neither
  asked[stream], count = {}, #names
  for i, name in ipairs(names) do
    local id = string.match(name, '^requeued%-(.*)')
    table.insert(asked[id and requeued or stream], id or name)
    place[name] = i
  end
end

local function values(key, id)
  local each = (#args - 2) / count
  local last = 2 + place[PREFIX[key] .. id] * each
  return unpack(args, last - each + 1, last)
end

local lost = {}
local function still_ours(key, ids)
  local exists, ours = our_group(key), {}
  -- If as many are pending under our name as we hold, none was taken from us.
  local countable = exists and not our_group(requeued)
  for _, holder in ipairs(countable and redis.call('XPENDING', key, group)[4] or {}) do
    if holder[1] == me and holder[2] == holding then return ids end
  end
  -- A batch is most often one run of ids, which this finds in one call.
  local run = exists and redis.call('XPENDING', key, group, ids[1], '+', #ids, me) or {}
  for i = 1, #ids do
    local id = ids[i]
    local in_run = run[i] and run[i][1] == id
    if in_run or exists and #redis.call('XPENDING', key, group, id, id, 1, me) > 0 then
      ours[#ours + 1] = id
    else
      lost[#lost + 1] = PREFIX[key] .. id
    end
  end
  return ours
end

-- Drop the start of the stream, as far as every group has acked it.
local function trim()
  local keep
  for _, info in ipairs(groups(stream)) do
    local ms, number = string.match(field(info, 'last-delivered-id'), '(%d+)-(%d+)')
    local needed = redis.call('XPENDING', stream, field(info, 'name'))[2]
      or string.format('%s-%.0f', ms, number + 1)
    if not keep or before(needed, keep) then keep = needed end
  end
  redis.call('XTRIM', stream, 'MINID', keep)
end

local shared = is_shared()
local function finish(key, ids, delete)
  redis.call('XACK', key, group, unpack(ids))
  if key == requeued or (delete and not shared) then redis.call('XDEL', key, unpack(ids)) end
end

local verbs = {}

function verbs.ack(key, ids) finish(key, ids, options.delete_after_ack) end

function verbs.park(key, ids)
  for _, id in ipairs(ids) do
    local reason, traceback, attempts, spare = values(key, id)
    local entry = redis.call('XRANGE', key, id, id)[1]
    redis.call('XADD', failed, '*', 'failed_format', '1', 'failed_group', group,
      'failed_id', PREFIX[key] .. id, 'failed_error', reason, 'failed_traceback', traceback,
      'failed_attempts', attempts, unpack(entry and entry[2] or {'message', spare}))
    finish(key, {id}, options.delete_after_reject)
  end
end

function verbs.release(key, ids)
  for _, id in ipairs(ids) do hand_back(key, id, 'RETRYCOUNT', values(key, id)) end
end

function verbs.renew(key, ids)
  for _, id in ipairs(ids) do redis.call('XCLAIM', key, group, me, 0, id, 'JUSTID') end
end

function verbs.record(key, ids)
  for _, id in ipairs(ids) do
    redis.call('XCLAIM', key, group, me, 0, id, 'JUSTID', 'RETRYCOUNT', values(key, id))
  end
end

for key, ids in pairs(asked) do
  local ours = #ids > 0 and still_ours(key, ids) or {}
  if #ours > 0 then verbs[verb](key, ours) end
end
local deletes = options.delete_after_ack and options.delete_after_reject
if shared and deletes and (verb == 'ack' or verb == 'park') then trim() end
return lost
