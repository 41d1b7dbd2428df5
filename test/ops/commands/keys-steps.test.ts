import { randomBytes } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { cleanUp, scratchFolder } from '../../../harness/processes.js'
import { isInstalled, startStore } from '../../../harness/stores.js'
import { openStore } from '../../../src/index.js'
import { checkout, payOuts } from '../../support/checkout.js'
import { guarded } from '../../support/guarded.js'
import { unavez } from '../../support/http.js'
import { quickOn } from '../../support/long.js'
import { failing, onceWith, settled } from '../../support/once.js'

function valueFile(content) {
  const file = join(scratchFolder(), 'value.json')
  writeFileSync(file, content)
  return ['--executed', '--value-file', file]
}

for (const kind of ['sqlite', 'postgres', 'redis']) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite'], kind), () => {
    let url
    let store
    beforeAll(async () => {
      url = (await startStore(kind)).url
      store = await openStore(url)
    })
    afterAll(() => store.close().then(cleanUp))

    function commandsFor(tenant, env = {}) {
      const keys = (...args) => unavez(['keys', ...args, '--store', url, '--tenant', tenant], { env })
      return { keys, resolve: (key, ...flags) => keys('resolve', key, '--reason', 'asked the bank', ...flags) }
    }

    test("a key is found by its step's id, the step is settled, and the retry finishes with that value", async () => {
      const { buy, idsOf } = checkout({ store }, 'finder')
      const { keys, resolve } = commandsFor('finder')
      await buy('doubted', 'charge')
      const found = JSON.parse((await keys('list', '--json', '--search', idsOf('charge')[0].toUpperCase())).stdout)
      expect(found).toMatchObject([
        { key: 'doubted', stepInDoubt: 'charge', error: { name: 'Error', code: 'ECONNRESET' }, verdictOn: 'step' },
      ])

      const value = '\ufeff{"id": "ch_1", "fee": {"$unavez": "bigint", "content": "30"}}\r\n'
      expect((await resolve('doubted', '--step', 'charge', ...valueFile(value))).stdout).toBe(
        'Settled the step "charge" as executed. The key is paused until its caller retries. The code gets this value.\n',
      )
      expect((await keys('list', '--state', 'paused')).stdout).toMatch(/paused +finder +doubted +POST \/pay +verdict/)
      expect({ answer: (await buy('doubted')).json, charges: idsOf('charge').length }).toEqual({
        answer: { charge: 'ch_1', fee: 'bigint' },
        charges: 1,
      })
    })

    if (kind !== 'sqlite') return

    test("list and show give the steps, their values and the error's kind, but never its message", async () => {
      const { buy, idsOf } = checkout({ store }, 'reader')
      const { keys } = commandsFor('reader')
      await buy('doubted', 'charge')
      await buy('paused', 'between')
      const commands = [['list'], ['list', '--csv'], ['show', 'doubted'], ['show', 'doubted', '--json']]
      const outputs = await Promise.all(commands.map(async (args) => (await keys(...args)).stdout))
      const [table, csv, shown, json] = outputs
      const [chargeId] = idsOf('charge')

      expect(table).toMatch(/unknown +reader +doubted +POST \/pay +throw +Error ECONNRESET +charge\n/)
      expect(table).toMatch(/paused +reader +paused +POST \/pay +throw +Error EPIPE +-\n/)
      expect(csv).toContain(
        'errorName,errorCode,stepInDoubt,stepInDoubtId,resumesAt,definition,version,waitsAt,contradictions\r\n',
      )
      expect(csv).toContain(`,Error,ECONNRESET,charge,${chargeId},,,,,\r\n`)
      expect(shown).toMatch(new RegExp(`charge +in-doubt +${chargeId} +\\d{4}-`))
      expect(shown).toContain("{ total: 12345678901234567890n, items: Map(1) { 'book' => 2 } }")
      expect(JSON.parse(json).steps).toMatchObject([
        { name: 'order', state: 'done', id: idsOf('order')[0], value: { json: expect.stringContaining('67890"') } },
        { name: 'charge', state: 'in-doubt', id: chargeId, value: null },
      ])
      expect(outputs.join()).not.toContain('4242')
    })

    test('a missing secret hides only the values, and erase says that they stay', async () => {
      const secret = randomBytes(32).toString('base64')
      const { buy, idsOf } = checkout({ store, secrets: [secret] }, 'secretive')
      await buy('k', 'between')
      const { keys } = commandsFor('secretive')
      const [hidden, opened, erased] = await Promise.all([
        keys('show', 'k'),
        commandsFor('secretive', { UNAVEZ_SECRETS: secret }).keys('show', 'k'),
        keys('erase', 'k', '--reason', 'asked to'),
      ])
      expect(hidden.stdout).toMatch(new RegExp(`charge +done +${idsOf('charge')[0]} .*hidden.*not among the secrets`))
      expect(opened.stdout).toContain('{"id":"ch_own"}')
      expect(erased.stdout).toContain("Its steps' values stay until it completes")
      expect((await buy('k')).json.charge).toBe('ch_own')
    })

    test('"not executed" runs only that step again, with the same id', async () => {
      const { buy, idsOf } = checkout({ store }, 'freer')
      const { resolve } = commandsFor('freer')
      await buy('k', 'charge')
      expect((await resolve('k', '--step', 'charge', '--not-executed')).stderr).toContain('add --force')
      expect((await resolve('k', '--step', 'charge', '--not-executed', '--force')).stdout).toContain('runs again')
      expect((await buy('k')).status).toBe(201)
      const [id] = idsOf('charge')
      expect({ orders: idsOf('order').length, charges: idsOf('charge') }).toEqual({ orders: 1, charges: [id, id] })
    })

    test('a verdict that does not fit its key says what to write, and changes nothing', async () => {
      const { buy, idsOf, info, trouble } = checkout({ store }, 'picky')
      await buy('doubted', 'charge')
      await buy('paused', 'between')
      trouble.chargeStep = "it's $(odd)"
      await buy('odd', 'charge')
      await guarded({ store }, () => new Response('', { status: 500 }), { tenant: 'picky' }).send('whole')
      const response = ['--executed', '--status', '201', '--body-file', valueFile('{}').at(-1)]
      const nameIt = `Ask the provider about its id, ${idsOf('charge')[0]}, then give --step charge, with --value-file`
      const cases = [
        [['doubted', '--not-executed', '--force'], nameIt],
        [['doubted', ...response], nameIt],
        [['doubted', '--step', 'order', ...valueFile('1')], nameIt],
        [['odd', '--not-executed'], `--step 'it'\\''s $(odd)'`],
        [['doubted', '--step', 'charge', '--executed'], '--executed --value-file FILE for a step'],
        [['doubted', '--step', 'charge', ...valueFile(Buffer.from('\ufeff{}', 'utf16le'))], 'not UTF-8'],
        [['paused', '--not-executed'], 'nothing to settle. The key is paused until its caller retries'],
        [['whole', ...valueFile('{}')], 'give --status N --body-file FILE'],
        [['whole', '--step', 'charge', '--not-executed'], 'No step of this key is in doubt'],
      ]
      const { resolve } = commandsFor('picky')
      for (const [args, advice] of cases) {
        expect(await resolve(...args)).toMatchObject({ code: 1, stderr: expect.stringContaining(advice) })
      }
      for (const key of ['doubted', 'odd', 'paused', 'whole']) {
        expect((await info(key, 'picky')).history).toHaveLength(1)
      }

      expect((await resolve('doubted', '--step', 'charge', ...response)).code).toBe(0)
    })

    test("a worksheet's row for a step takes no response, and its plan names the step", async () => {
      const { buy } = checkout({ store }, 'clerk')
      const { keys } = commandsFor('clerk')
      await buy('k', 'charge')
      const worksheet = (await keys('list', '--worksheet')).stdout
      const file = join(scratchFolder(), 'outage.csv')
      const settleWith = (cells) => {
        writeFileSync(file, worksheet.replace('clerk,k,,,', `clerk,k,${cells}`))
        return keys('resolve', '--from-csv', file, '--reason', 'asked the bank', '--yes')
      }

      const refused = await settleWith('executed,201,{"paid":true}')
      expect(refused).toMatchObject({ code: 1, stderr: expect.stringContaining('leave the status blank') })
      const { stdout } = await settleWith('executed,,{"id":"ch_1"}')
      expect(stdout).toContain('1 key will be settled as executed at the step "charge"')
      expect((await buy('k')).json.charge).toBe('ch_1')
    })

    test('a key of once takes a value or a body, also when it has completed without its value', async () => {
      const { once } = onceWith({ store, tenant: 'worker', limits: { responseBytes: 100 } })
      const { keys, resolve } = commandsFor('worker')
      for (const key of ['value', 'body']) await settled(once(key, {}, failing()))
      await once('large', {}, () => 'x'.repeat(200))
      const [shown, refused] = await Promise.all([keys('show', 'large'), resolve('large', '--not-executed', '--force')])
      expect(shown.stdout).toContain('its result was not stored')
      expect(refused.stderr).toContain('Settle it as executed, with --value-file FILE')

      await Promise.all([
        resolve('value', ...valueFile('"by value"')),
        resolve('body', '--executed', '--status', '200', '--body-file', valueFile('"by body"').at(-1)),
        resolve('large', ...valueFile('"short"')),
      ])
      const values = await Promise.all(['value', 'body', 'large'].map((key) => once(key, {}, failing())))
      expect(values).toEqual(['by value', 'by body', 'short'])
    })

    test('a defined operation shows when it resumes, and one that keeps failing is tried again', async () => {
      const { keys, resolve } = commandsFor('payer')
      await payOuts({ store, tenant: 'payer', name: 'patient' }, { backoff: '1h', maxBackoff: '1h' }).pay('later')
      const { pay, bank, finished } = payOuts({ store, tenant: 'payer' })
      await pay('stuck')
      const [later, stuck] = await Promise.all([keys('show', 'later'), keys('show', 'stuck')])
      expect(Date.parse(/resumesAt +(\S+)/.exec(later.stdout)[1]) - Date.now()).toBeGreaterThan(50 * 60_000)
      expect(stuck.stdout).toMatch(/keeps-failing[\s\S]*ECONNREFUSED[\s\S]*try again with --not-executed/)

      bank.isDown = false
      expect((await resolve('stuck', '--not-executed')).stdout).toContain('resumes it in the background')
      await finished('stuck')
      expect({ value: await pay('stuck'), holds: bank.holds }).toEqual({ value: 'paid', holds: 1 })
    })
  })
}
