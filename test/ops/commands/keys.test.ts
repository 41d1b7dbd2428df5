import { randomBytes } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { cleanUp, scratchFolder, until } from '../../../harness/processes.js'
import { isInstalled, STORE_KINDS, startStore } from '../../../harness/stores.js'
import { createKeys, openStore } from '../../../src/index.js'
import { guarded } from '../../support/guarded.js'
import { latch, silent, unavez } from '../../support/http.js'
import { quickOn } from '../../support/long.js'

function saved(content) {
  const file = join(scratchFolder(), 'body')
  writeFileSync(file, content)
  return file
}

for (const kind of STORE_KINDS) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite'], kind), () => {
    let url
    let store
    beforeAll(async () => {
      url = (await startStore(kind)).url
      store = await openStore(url)
    })
    afterAll(() => store.close().then(cleanUp))
    const keys = (...args) => unavez(['keys', ...args, '--store', url])
    const listed = async (...args) => JSON.parse((await keys('list', '--json', ...args)).stdout).map(({ key }) => key)

    /** A key ends with the status in its body, and has the body's other members as labels. */
    function service(tenant, options = {}) {
      const labels = (_request, { status: _status, ...others }) => others
      const made = guarded(
        { store, ...options },
        async (_operation, _runs, request) => new Response('own', { status: (await request.json()).status }),
        { tenant, labels },
      )
      return { ...made, pay: (key, status = 500, others = {}) => made.send(key, JSON.stringify({ status, ...others })) }
    }

    test('list filters by state, tenant, label, text and age, and pages', async () => {
      const { pay } = service('lister')
      for (const [key, status] of [
        ['a', 500],
        ['b', 201],
        ['c', 500],
        ['d', 429],
        ['e', 500],
      ])
        await pay(key, status, { order: `Order=${key}` })
      await service('neighbour').pay('a')
      const mine = ['--tenant', 'lister']
      const lists = [
        ['--state', 'unknown'],
        ['--state', 'released'],
        ['--label', 'order=Order=b'],
        ['--search', 'ORDER=E'],
        ['--older-than', '1h'],
        ['--newer-than', '1h'],
      ]
      const found = await Promise.all(lists.map(async (flags) => (await listed(...mine, ...flags)).sort().join('')))
      expect(found).toEqual(['ace', 'd', 'b', 'e', '', 'abcde'])
      const first = await keys('list', ...mine, '--json', '--limit', '2')
      const rest = await listed(...mine, '--after', /--after (\S+)/.exec(first.stderr)[1])
      const paged = [...JSON.parse(first.stdout).map(({ key }) => key), ...rest]
      // On a cluster, a slow command's heartbeat adds enough rows for SCAN to repeat a key.
      expect([...(kind === 'cluster' ? new Set(paged) : paged)].sort().join('')).toBe('abcde')
      expect([(await keys('show', 'b')).stdout, (await keys('show', 'a')).stderr]).toEqual([
        expect.stringMatching(/tenant +lister[\s\S]*201 own/),
        expect.stringMatching(/Several tenants.*neighbour/),
      ])
      expect((await keys('show', 'ch_1', ...mine)).stderr).toMatch(/no key ch_1.*keys list --operation ID/)
    })

    test('resolve settles either way and records who and why; erase leaves the key taken', async () => {
      const { pay, runs } = service('settler')
      await Promise.all([pay('paid', 500, { order: 1 }), pay('unpaid')])
      const signed = ['--tenant', 'settler', '--reason', 'ticket 7', '--by', 'ana']
      expect(
        (
          await keys(
            'resolve',
            'paid',
            ...signed,
            '--executed',
            '--status',
            '201',
            '--body-file',
            saved('\ufeff{"id":1}'),
          )
        ).code,
      ).toBe(0)
      expect(await pay('paid', 500, { order: 1 })).toMatchObject({ status: 201, text: '{"id":1}' })
      expect(await keys('resolve', 'unpaid', ...signed, '--not-executed')).toMatchObject({
        code: 1,
        stderr: expect.stringContaining('add --force'),
      })
      const forced = JSON.parse(
        (await keys('resolve', 'unpaid', ...signed, '--not-executed', '--force', '--json')).stdout,
      )
      expect(forced.history.at(-1)).toMatchObject({ by: 'ana', reason: 'ticket 7', forced: true })
      await keys('erase', 'paid', ...signed)
      expect([(await pay('paid', 500, { order: 1 })).status, (await pay('unpaid')).status, runs.length]).toEqual([
        409, 500, 3,
      ])
    })

    test('of many operators and a late owner, one wins', async () => {
      const [running, finish] = [latch(), latch()]
      const { send, info } = guarded(
        { store, timeout: 20 },
        ({ signal }) => signal.addEventListener('abort', running.open) ?? finish.then(() => new Response('owner')),
      )
      const first = send('raced')
      await running
      await until('its timeout is saved', async () => (await info('raced')).state === 'unknown')
      const verdicts = ['ana', 'ben', 'eva'].map((by) =>
        createKeys({ store, logger: silent }).resolve(
          { tenant: 'shop', key: 'raced' },
          { outcome: 'executed', response: { status: 200, body: by } },
          { by, reason: 'race' },
        ),
      )
      finish.open()
      const winners = (await Promise.all(verdicts)).filter(({ done }) => done).map(({ key }) => key.history.at(-1).by)
      await first
      expect(winners.length).toBeLessThanOrEqual(1)
      expect((await send('raced')).text).toBe(winners[0] ?? 'owner')
    })

    test('reencrypt retires a secret', async () => {
      const [old, fresh] = [randomBytes(32).toString('base64'), randomBytes(32).toString('base64')]
      await service('rotor', { secrets: [old] }).pay('secret', 201)
      expect((await keys('show', 'secret', '--tenant', 'rotor')).stdout).toContain('not among the secrets')
      await service('rotor', { secrets: [randomBytes(32).toString('hex')] }).pay('foreign', 201)
      const moved = await unavez(['keys', 'reencrypt', '--tenant', 'rotor', '--store', url], {
        env: { UNAVEZ_SECRETS: `${fresh},${old}` },
      })
      expect(moved).toMatchObject({ code: 1, stderr: expect.stringContaining('key foreign, tenant rotor') })
      expect((await service('rotor', { secrets: [fresh] }).pay('secret', 201)).text).toBe('own')
    })

    if (kind !== 'sqlite') return

    test("callers' text stays text in the terminal and in a spreadsheet", async () => {
      const labels = {
        formula: '=1+1',
        spaced: ' @SUM(A1)',
        split: 'a;-2+3',
        negative: -5,
        quoted: 'a,"b"',
        escape: '\x1b[2J\x9b\u202e\n',
        name: 'Muñoz',
      }
      await service('+tenant').pay('=HYPERLINK("x")', 500, labels)
      const outputs = await Promise.all(
        [[], ['--json'], ['--csv']].map(async (flags) => (await keys('list', '--tenant', '+tenant', ...flags)).stdout),
      )
      for (const output of [...outputs, (await keys('show', '=HYPERLINK("x")')).stdout])
        expect(output.replace(/\r?\n/g, '')).not.toMatch(/[\p{Cc}\u202e]/u)
      expect(JSON.parse(outputs[1])[0].labels.escape).toBe(labels.escape)
      expect(outputs[2]).toMatch(
        /^\ufefftenant,key,state,.*label.escape,label.formula.*\r\n'\+tenant,"'=HYPERLINK\(""x""\)",unknown,/,
      )
      expect(outputs[2]).toContain(`,'=1+1,Muñoz,-5,"a,""b""",' @SUM(A1),"a;'-2+3"\r\n`)
    })

    test.each([
      [['--tenant', 'picky'], /Give a verdict/],
      [['--not-executed'], /Add --tenant. This key belongs to: picky/],
      [['--tenant', 'picky', '--executed', '--status', '99', '--body-file', saved('{}')], /--status is "99"/],
      [['--tenant', 'picky', '--executed', '--status', '201', '--body-file', saved('{"id":')], /not valid JSON/],
      [
        [
          '--tenant',
          'picky',
          '--executed',
          '--status',
          '201',
          '--body-file',
          saved(Buffer.from('\ufeff{}', 'utf16le')),
        ],
        /not UTF-8/,
      ],
    ])('a doubtful verdict is refused: %j', async (flags, message) => {
      const { pay, info } = service('picky')
      await pay('picky')
      expect(await keys('resolve', 'picky', '--reason', 'r', ...flags)).toMatchObject({
        code: 1,
        stderr: expect.stringMatching(message),
      })
      expect((await info('picky', 'picky')).state).toBe('unknown')
    })
  })
}
