import { utimesSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { scratchFolder } from '../../../harness/processes.js'
import { resolve } from '../../../src/ops/commands/keys-change.js'
import { worksheetOf } from '../../../src/ops/commands/keys-file.js'
import { keyText } from '../../../src/ops/commands/keys-show.js'
import { keyDetail, keyJson } from '../../../src/ops/console/present.js'
import { guarded } from '../../support/guarded.js'

const MINUTE = 60_000
const inTurn =
  (...statuses) =>
  (_operation, runs) =>
    new Response('{}', { status: statuses[runs.length - 1] })

/** Runs `keys resolve` on many keys, and gives each key's result. */
async function resolveMany(keys, flags) {
  const log = vi.spyOn(console, 'log').mockImplementation(() => {})
  vi.spyOn(console, 'error').mockImplementation(() => {})
  onTestFinished(() => {
    vi.restoreAllMocks()
    process.exitCode = undefined
  })
  await resolve(keys, { by: 'ana', reason: 'not on the statement', yes: true, json: true, ...flags }, undefined)
  return Object.fromEntries(JSON.parse(log.mock.lastCall[0]).map(({ key, result, code }) => [key, code ?? result]))
}

test.each([
  ['--until', { until: new Date(Date.now() + 20 * MINUTE).toISOString() }],
  ['--older-than', { olderThan: '40m' }],
])('"not executed" with %s leaves a key that was released in the period and ran after it', async (_, period) => {
  const { send, keys, clock } = guarded({}, inTurn(502, 429, 502))
  await send('stranded')
  await send('retried')
  clock.ahead = 30 * MINUTE
  await send('retried')
  clock.ahead = 60 * MINUTE
  expect(await resolveMany(keys, { ...period, notExecuted: true })).toEqual({
    stranded: 'done',
    retried: 'unknown-again',
  })
})

test.each([
  ['a duplicate in observe mode', { mode: 'observe' }],
  ['a repeat', { repeatable: '24h' }],
])('"not executed" from a file leaves a key that had %s after the file was saved', async (_, options) => {
  const { send, keys, clock } = guarded(options, inTurn(502, 502, 502))
  await send('stranded')
  await send('retried')
  clock.ahead = 30 * MINUTE
  await send('retried')
  clock.ahead = 60 * MINUTE
  const fromCsv = join(scratchFolder(), 'verdicts.csv')
  writeFileSync(fromCsv, 'tenant,key,outcome\nshop,stranded,not-executed\nshop,retried,not-executed\n')
  const savedAt = new Date(Date.now() - 40 * MINUTE)
  utimesSync(fromCsv, savedAt, savedAt)
  expect(await resolveMany(keys, { fromCsv })).toEqual({ stranded: 'done', retried: 'unknown-again' })
})

test('nobody is sent to the provider with the operation id of an observed key', async () => {
  const { send, keys, info } = guarded({ mode: 'observe' }, inTurn(502))
  await send('k')
  const key = await vi.waitUntil(() => info('k').then((found) => found?.state === 'unknown' && found))
  expect([...worksheetOf([keyJson(key)])].join('')).not.toContain(key.operationId)
  expect(keyText(await keyDetail(keys, key))).toContain('may never have got the operation id')
})
