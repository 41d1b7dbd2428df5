import { spawn } from 'node:child_process'
import { utimesSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { gzipSync } from 'node:zlib'
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest'
import { CLI, cleanUp, scratchFolder, until } from '../../../harness/processes.js'
import { has } from '../../../harness/programs.js'
import { openStore } from '../../../src/index.js'
import { guarded } from '../../support/guarded.js'
import { unavez } from '../../support/http.js'

const folder = scratchFolder()
const url = `sqlite:${folder}/keys.db`
const SIGNED = ['--store', url, '--reason', 'the outage', '--by', 'ana']
const command = (...args) => unavez(['keys', ...args, ...SIGNED])
const FREE = [{ outcome: 'not-executed' }, { by: 'bo', reason: 'voided', force: true }]
let store
beforeAll(async () => {
  store = await openStore(url, { create: true })
})
afterAll(() => store.close().then(cleanUp))

function saved(...lines) {
  const file = join(scratchFolder(), 'verdicts.csv')
  writeFileSync(file, ['tenant,key,outcome,status,body', ...lines].join('\n'))
  return file
}

/** Each request ends with the status in its header, so a retry of it can end otherwise. */
function service(tenant) {
  const answer = (_operation, _runs, { headers }) => new Response('own', { status: Number(headers.get('status')) })
  const made = guarded({ store }, answer, { tenant })
  const states = async (...keys) =>
    Object.fromEntries(await Promise.all(keys.map(async (key) => [key, (await made.info(key, tenant))?.state])))
  return { ...made, states, pay: (key, status = 502, path?) => made.send(key, '{}', { status }, path) }
}

test('a filter settles its keys alone, under the rules of one verdict, and only after a yes', async () => {
  const { pay, states, info } = service('filtered')
  await Promise.all([pay('a', 502, '/orders/1/pay'), pay('b', 500, '/orders/2/pay'), pay('c', 502, '/refunds')])
  await service('neighbour').pay('a', 502, '/orders/1/pay')
  const flags = ['resolve', '--tenant', 'filtered', '--cause', 'status-502', '--route', '/orders/*', '--not-executed']

  const [early, dry, unasked, unfiltered, blank] = await Promise.all([
    command(...flags, '--yes'),
    command(...flags, '--force', '--dry-run'),
    command(...flags, '--force'),
    command('resolve', '--not-executed', '--force', '--yes'),
    command('resolve', '--not-executed', '--force', '--yes', '--since', ''),
  ])
  expect({ early, dry, unasked, unfiltered, blank }).toMatchObject({
    early: { code: 1, stdout: expect.stringContaining('1 key refused (too-early)') },
    dry: { code: 0, stdout: expect.stringContaining('1 key would be settled as not executed, forced') },
    unasked: { code: 1, stderr: expect.stringContaining('Add --yes') },
    unfiltered: { code: 1, stderr: expect.stringContaining('Say which keys') },
    blank: { code: 1, stderr: expect.stringContaining('--since is blank') },
  })
  expect(await states('a')).toEqual({ a: 'unknown' })

  expect(await command(...flags, '--force', '--yes')).toMatchObject({
    code: 0,
    stderr: expect.stringContaining('1 of 1'),
  })
  expect({ ...(await states('a', 'b', 'c')), neighbour: (await info('a', 'neighbour')).state }).toEqual({
    a: 'released',
    b: 'unknown',
    c: 'unknown',
    neighbour: 'unknown',
  })
  expect((await info('a', 'filtered')).history.at(-1)).toMatchObject({ by: 'ana', reason: 'the outage', forced: true })

  await pay('a', 502, '/orders/1/pay')
  expect((await command(...flags, '--force', '--yes')).stdout).toContain('1 key refused (unknown-again)')
  expect(await states('a')).toEqual({ a: 'unknown' })
})

test('a file can be run again, and frees no key that has become unknown since', async () => {
  const { pay, states, runs } = service('filed')
  await Promise.all([pay('paid'), pay('unpaid'), pay('again'), pay('stray', 404), pay('later', 429)])
  const rows = ['unpaid', 'again', 'later'].map((key) => `filed,${key},not-executed,,`)
  const file = saved('filed,paid,executed,201,"{""id"":7}"', ...rows, 'filed,stray,executed,201,{}')
  const resultsOf = async () => {
    const { stdout } = await command('resolve', '--from-csv', file, '--force', '--yes', '--json')
    return Object.fromEntries(JSON.parse(stdout).map(({ key, result, code }) => [key, code ?? result]))
  }
  expect(await resultsOf()).toEqual({
    paid: 'done',
    unpaid: 'done',
    again: 'done',
    later: 'already',
    stray: 'not-unknown',
  })
  expect(await pay('paid')).toMatchObject({ status: 201, text: '{"id":7}' })

  await Promise.all([pay('again'), pay('later'), pay('unpaid', 201)])
  const expected = { paid: 'already', unpaid: 'already', again: 'unknown-again', stray: 'not-unknown' }
  expect(await resultsOf()).toEqual({ ...expected, later: 'unknown-again' })
  // Saving the file again vouches for a first doubt, but not for one that came after a verdict.
  utimesSync(file, new Date(), new Date())
  expect(await resultsOf()).toEqual({ ...expected, later: 'done' })
  expect({ ...(await states('again')), runs: runs.length }).toEqual({ again: 'unknown', runs: 8 })
})

test('a worksheet settles the attempts that it lists, and no later one', async () => {
  const { pay, states, keys } = service('sheet')
  await Promise.all([pay('007'), pay('=1+1')])
  await keys.resolve({ tenant: 'sheet', key: '007' }, ...FREE)
  await pay('007')
  const { stdout } = await unavez(['keys', 'list', '--worksheet', '--tenant', 'sheet', '--store', url])
  const file = join(folder, 'worksheet.csv')
  writeFileSync(file, stdout.replace(/^(sheet,[^,]+,)/gm, '$1not-executed'))
  expect((await command('resolve', '--from-csv', file, '--force', '--yes')).code).toBe(0)
  expect(await states('007', '=1+1')).toEqual({ '007': 'released', '=1+1': 'released' })

  await pay('007')
  expect((await command('resolve', '--from-csv', file, '--force', '--yes')).code).toBe(1)
  expect(await states('007')).toEqual({ '007': 'unknown' })
})

test('one row that does not fit its key stops the whole file', async () => {
  const { pay, states } = service('whole')
  await Promise.all([pay('good'), pay('route'), pay('0042')])
  const file = saved('whole,good,executed,201,{}', 'whole,route,executed,,{}', 'whole,42,executed,201,{}')
  expect(await command('resolve', '--from-csv', file, '--yes')).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/line 3: .*need a response.*\n.*line 4: .*spreadsheet.*\n.*Nothing was changed/),
  })
  expect(await states('good')).toEqual({ good: 'unknown' })
})

test.skipIf(!has('python3'))('a yes covers the keys that were shown, as they were then', async () => {
  const { pay, states, keys } = service('asked')
  await Promise.all([pay('same'), pay('changed')])
  const args = [
    'keys',
    'resolve',
    '--tenant',
    'asked',
    '--executed',
    '--status',
    '402',
    '--body-file',
    saved(),
    ...SIGNED,
  ]
  const onTerminal = ['-c', 'import pty, sys; pty.spawn(sys.argv[1:])', process.execPath, CLI, ...args]
  const child = spawn('python3', onTerminal)
  onTestFinished(() => void child.kill())
  let output = ''
  child.stdout.on('data', (chunk) => (output += chunk))
  await until('it asks', () => output.includes('Change 2 keys?'))

  await keys.resolve({ tenant: 'asked', key: 'changed' }, ...FREE)
  await Promise.all([pay('changed'), pay('new')])
  child.stdin.write('y\n')
  await until('it reports', () => output.includes('refused (changed)'))
  expect(await states('same', 'changed', 'new')).toEqual({ same: 'completed', changed: 'unknown', new: 'unknown' })
  expect(output).toContain('bo settled it as not executed')
})

test('a filter frees the keys that one status completed, once', async () => {
  const { pay, states } = service('ingress')
  await Promise.all([pay('stray', 404), pay('twice', 404), pay('declined', 402), pay('paid', 201)])
  const flags = ['free', '--tenant', 'ingress', '--status', '404', '--yes']
  expect((await command(...flags)).stdout).toContain('2 keys freed from status 404.')
  await pay('twice', 404)
  expect((await command(...flags)).stdout).toContain('1 key refused (freed-before)')
  expect(await states('stray', 'twice', 'declined', 'paid')).toEqual({
    stray: 'released',
    twice: 'completed',
    declined: 'completed',
    paid: 'completed',
  })
  expect(await command('free', 'paid', '--tenant', 'ingress')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('Only a key that a stray 4xx completed'),
  })
})

test('a tenant is erased only after a yes', async () => {
  const { pay } = service('leaver')
  await pay('a', 201)
  const [unasked, before] = [await command('erase-tenant', 'leaver'), await pay('a')]
  const [agreed, after] = [await command('erase-tenant', 'leaver', '--yes'), await pay('a')]
  expect({ unasked, before, agreed, after }).toMatchObject({
    unasked: { code: 1, stdout: expect.stringContaining('1 key will be erased') },
    before: { status: 201 },
    agreed: { code: 0, stdout: expect.stringContaining('1 key erased') },
    after: { status: 409 },
  })
})

test('a dry run shows the response that it would store, and a failure’s status needs a yes', async () => {
  const { pay, states } = service('previewed')
  await Promise.all([pay('a'), pay('b')])
  const body = join(scratchFolder(), 'body.json')
  writeFileSync(body, '{"id":"pay_1"}\n')
  const executed = (status) => ['--tenant', 'previewed', '--executed', '--status', status, '--body-file', body]
  const file = saved('previewed,a,executed,201,first', 'previewed,b,executed,500,second')
  const [one, filtered, fromFile, unasked] = await Promise.all([
    command('resolve', 'a', ...executed('201'), '--dry-run'),
    command('resolve', ...executed('201'), '--dry-run'),
    command('resolve', '--from-csv', file, '--dry-run'),
    command('resolve', 'a', ...executed('429')),
  ])
  const shown = '201 [content-type: application/json; charset=utf-8] {"id":"pay_1"}'
  expect({ one, filtered, fromFile, unasked, states: await states('a') }).toMatchObject({
    one: { stdout: expect.stringContaining(shown) },
    filtered: { stdout: expect.stringContaining(shown) },
    fromFile: {
      stdout: expect.stringMatching(/ a .*201 .* first\n.* b .*500 .* second\n.*Status 500 tells the caller/s),
    },
    unasked: { code: 1, stderr: expect.stringMatching(/Status 429 tells the caller.*Add --yes/s) },
    states: { a: 'unknown' },
  })
  await command('resolve', 'a', ...executed('429'), '--yes')
  expect(await states('a')).toEqual({ a: 'completed' })
})

test('show prints a compressed Latin-1 response as text', async () => {
  const headers = { 'content-encoding': 'gzip', 'content-type': 'text/plain; charset=iso-8859-1' }
  await guarded({ store }, () => new Response(gzipSync(Buffer.from('Peña', 'latin1')), { headers })).send('zipped')
  expect((await unavez(['keys', 'show', 'zipped', '--store', url])).stdout).toMatch(/response +200 Peña\n/)
})
