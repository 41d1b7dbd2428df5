import { expect, test } from 'vitest'
import { Namings } from '../../src/engine/claiming/namings.js'
import { Service } from '../../src/engine/claiming/service.js'
import { createParts } from '../../src/engine/parts.js'
import { systemRuntime } from '../../src/engine/runtime.js'
import { openMemory } from '../../src/index.js'

test('a process with a slow clock stops trusting its reading before a new naming is first used', async () => {
  const store = openMemory()
  let time = 0
  const withClockRate = (rate) => {
    const skip = async (ms) => {
      time += ms / rate
    }
    const runtime = { ...systemRuntime, now: () => time * rate, skip }
    return new Namings(createParts({ store, runtime }), new Service('http', {}))
  }
  const [slow, fast] = [withClockRate(0.91), withClockRate(1.09)]
  await slow.all(undefined)
  await fast.all('@shop')
  expect(slow.cached(undefined) ?? (await slow.all(undefined))).toEqual(['@shop'])
})
