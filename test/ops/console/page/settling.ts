import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { CLI, Process } from '../../../../harness/processes.js'
import { startStore } from '../../../../harness/stores.js'
import { openStore } from '../../../../src/index.js'
import { checkout, payOuts } from '../../../support/checkout.js'
import { HOUR, NOT_EXECUTED, nextRefresh, open, press, shop, sign } from '../../../support/console.js'
import { failingOnce, TOKEN } from '../../../support/failing-once.js'
import { guarded } from '../../../support/guarded.js'
import { LONG } from '../../../support/long.js'

export function settling() {
  test('an unknown payment is found by its label, by keyboard, and its retry gets the settled answer', async () => {
    const { gateway, pay, upstream } = await failingOnce()
    for (const order of ['A-100', 'A-200', 'A-300']) await pay(`key-${order[2]}`, order)
    const page = await open(gateway.admin)
    await page.getByLabel('Admin token').fill('wrong')
    await page.keyboard.press('Enter')
    await page.getByText('not accepted').waitFor()
    await page.getByLabel('Admin token').fill(TOKEN)
    await page.keyboard.press('Enter')
    await page.getByText('3 shown').waitFor()
    expect(await page.locator('tbody a').allTextContents()).toEqual(['key-1', 'key-2', 'key-3'])
    await page.keyboard.press('/')
    await page.keyboard.type('a-200')
    await page.getByText('1 shown').waitFor()
    await page.keyboard.press('ArrowDown')
    await page.keyboard.press('Enter')
    await page.getByRole('button', { name: 'It was executed' }).press('Enter')
    await page.getByLabel('Response body').fill(' ')
    await page.getByRole('button', { name: 'Settle as executed' }).click()
    expect((await pay('key-2', 'A-200')).status).toBe(409)
    await sign(page, 'The bank shows it')
    await page.getByRole('button', { name: 'Settle as executed' }).click()
    await page.getByText('The body is blank').waitFor()
    await page.getByLabel('Response body').fill('{"id":"settled"}')
    await page.getByRole('button', { name: 'Settle as executed' }).click()
    await page.getByText('Settled as executed by Ana').waitFor()
    expect([await pay('key-2', 'A-200'), upstream.runs('key-2')]).toMatchObject([
      { status: 201, json: { id: 'settled' } },
      1,
    ])
  })

  test('"not executed" is refused too early, and then forced, from the console command', async () => {
    const { gateway, pay, upstream } = await failingOnce()
    await pay('k', 'A')
    const command = new Process(process.execPath, [CLI, 'console', '--store', gateway.store, '--port', '0'])
    onTestFinished(() => command.kill())
    const page = await open(await command.printed(/http:\S+/))
    await page.locator('tbody a').click()
    expect(page.url()).not.toContain('token')
    await page.getByRole('button', { name: 'It was not executed' }).click()
    await sign(page, 'The bank has no trace')
    await page.getByRole('button', { name: 'Free the key' }).click()
    await page.getByText(/Too early.*may be paid twice/).waitFor()
    expect((await pay('k', 'A')).status).toBe(409)
    await page.getByLabel('Force it').check()
    await page.getByRole('button', { name: 'Free the key' }).click()
    await page.getByText('by Ana, forced').waitFor()
    expect((await pay('k', 'A')).json).toEqual({ id: 'second' })
    expect(new Set(upstream.calls.map(({ headers }) => headers['idempotency-operation-id'])).size).toBe(1)
  })

  test('a key or a step that is known to have had its effect is not offered to be freed', async () => {
    const { pay, settle, visit, store } = await shop()
    await pay('stray', { status: 404 })
    await pay('settled', { status: 503 })
    await settle('settled', { outcome: 'executed', response: { status: 409, body: { paid: true } } })
    await guarded({ store, resumable: true }, ({ step }) => step('charge', () => new Response()))
      .send('step')
      .catch(() => {})
    const offers = []
    for (const key of ['stray', 'settled', 'step']) {
      const page = await visit(`tenant=shop&key=${key}`)
      offers.push(await page.getByRole('button', { name: /free|executed|Supply/ }).allTextContents())
    }
    expect(offers).toEqual([['Force free…'], [], ['Supply the value…']])
  })

  test('force free is not offered where a late result would have it refused', LONG, async () => {
    const { provider, pay, clock, settle, visit, info } = await shop()
    let finish
    provider.answer = () => new Promise((resolve) => (finish = resolve))
    const first = pay('k')
    await expect.poll(() => finish).toBeDefined()
    clock.now += HOUR
    await settle('k', NOT_EXECUTED)
    await pay('k', { status: 404 })
    finish(Response.json({ id: 'late' }, { status: 201 }))
    await first
    await expect.poll(async () => (await info('k')).history.at(-1).type).toBe('contradiction')
    const page = await visit('tenant=shop&key=k')
    expect(await page.locator('main').getByRole('button').allInnerTexts()).toEqual([
      'Mark as handled…',
      'Erase the response and labels…',
    ])
    expect(await page.locator('#meaning').innerText()).toContain('status 404')
  })

  test('a key’s page says what a retry will do, and until when, and when to ask the provider again', LONG, async () => {
    const { visit, pay, clock, runs } = await shop({ route: { repeatable: '24h' } })
    await pay('k', { status: 503 })
    const page = await visit('tenant=shop&key=k')
    const end = await page.evaluate(
      (ms) => new Date(ms).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'long' }),
      clock.now + 24 * HOUR,
    )
    const meaning = () => page.locator('#meaning').innerText()
    expect(await meaning()).toContain(`Until ${end}, a retry runs the work again with the same id`)
    expect(await page.locator('.prose').innerText()).toContain('ask again after that time')
    await page.keyboard.press('s')
    await page.keyboard.press('Tab')
    await page.keyboard.press('Enter')
    await sign(page, 'No trace')
    await press(page, 'Free the key')
    await page.getByText(/Too early.*ask again after that time/).waitFor()
    await press(page, /^Cancel$/)
    await pay('k')
    expect(runs.length).toBe(2)

    clock.now += 24 * HOUR
    await nextRefresh(page)
    await pay('k')
    expect({ meaning: await meaning(), advice: await page.locator('.prose small').count(), runs: runs.length }).toEqual(
      {
        meaning: 'Money may have moved. Retries are held until this key is settled.',
        advice: 0,
        runs: 2,
      },
    )
  })

  describe('with steps', () => {
    let store
    let command
    let link
    beforeAll(async () => {
      const { url } = await startStore('sqlite')
      store = await openStore(url)
      command = new Process(process.execPath, [CLI, 'console', '--store', url, '--port', '0'])
      link = await command.printed(/http:\S+/)
    })
    afterAll(() => Promise.all([command.kill(), store.close()]))
    const openKey = (key) => open(`${link}&tenant=shop&key=${key}`)

    test('a step is found by its id and settled by keyboard, and its key waits among the paused ones', async () => {
      const { buy, idsOf } = checkout({ store })
      await buy('doubted', 'charge')
      await buy('another', 'transfer')
      const page = await open(link)
      await page.getByText('2 shown').waitFor()
      await page.keyboard.press('/')
      await page.keyboard.type(idsOf('charge')[0])
      await page.getByText('1 shown').waitFor()
      expect(await page.locator('tbody tr').innerText()).toMatch(/in doubt: charge[\s\S]*Error \(ECONNRESET\)/)
      await page.keyboard.press('ArrowDown')
      await page.keyboard.press('Enter')
      await page.getByRole('list', { name: 'Timeline' }).waitFor()
      expect(await page.locator('.timeline .step').allInnerTexts()).toEqual([
        expect.stringMatching(/order\s+done[\s\S]*12345678901234567890n/),
        expect.stringMatching(new RegExp(`charge\\s+in doubt[\\s\\S]*${idsOf('charge')[0]}`)),
      ])

      await page.keyboard.press('Tab')
      await page.keyboard.press('Enter')
      for (const text of ['The bank shows it', 'Ana', '{"id":9007199254740993}', '', '']) {
        await page.keyboard.type(text)
        await page.keyboard.press('Tab')
      }
      await page.keyboard.press('Enter')
      await page.getByText('would read the number').waitFor()
      await page.getByRole('textbox', { name: 'Value' }).fill('{"id":"ch_1"}')
      await page.getByRole('button', { name: 'Settle as executed' }).press('Enter')
      await page.getByText('Settled the step “charge” as executed by Ana').waitFor()
      await page.keyboard.press('Escape')
      await page.getByRole('link', { name: 'Show the paused keys: 1' }).press('Enter')
      await page.getByText('after charge').waitFor()
      expect({ answer: (await buy('doubted')).json.charge, transfers: idsOf('transfer').length }).toEqual({
        answer: 'ch_1',
        transfers: 2,
      })
    })

    test('on a phone, one step is freed and one that returns nothing is settled, and markup in a name stays text', async () => {
      const { buy, idsOf, trouble } = checkout({ store })
      trouble.chargeStep = `<img/src=x/onerror=alert(1)>${'x'.repeat(60)}`
      await buy('phone', 'charge')
      const page = await openKey('phone')
      await page.setViewportSize({ width: 360, height: 740 })
      await page.getByRole('button', { name: 'It was not executed' }).click()
      expect({
        images: await page.locator('main img, dialog img').count(),
        width: await page.evaluate('document.documentElement.scrollWidth'),
      }).toEqual({ images: 0, width: 360 })
      await sign(page, 'Voided')
      await page.getByRole('button', { name: 'Free the step' }).click()
      await page.getByLabel('Force it').check()
      await page.getByRole('button', { name: 'Free the step' }).click()
      await page.getByText('by Ana, forced').waitFor()

      await buy('phone', 'transfer')
      await page.reload()
      await page.getByRole('button', { name: 'It was executed' }).click()
      await sign(page, 'The bank shows it')
      await page.getByLabel('This step returns nothing').check()
      await page.getByRole('button', { name: 'Settle as executed' }).click()
      await page.getByText('Settled the step “transfer” as executed by Ana').waitFor()
      expect({
        status: (await buy('phone')).status,
        charges: idsOf('charge').length,
        transfers: idsOf('transfer').length,
      }).toEqual({ status: 201, charges: 2, transfers: 1 })
    })

    test('an operation that keeps failing is tried again', async () => {
      const { pay, bank, finished } = payOuts({ store })
      await pay('stuck')
      bank.isDown = false
      const page = await openKey('stuck')
      await page.getByRole('button', { name: 'Try again…' }).click()
      await sign(page, 'The bank is back')
      await page.getByRole('button', { name: 'Try again', exact: true }).click()
      await finished('stuck')
      expect({ value: await pay('stuck'), holds: bank.holds }).toEqual({ value: 'paid', holds: 1 })
    })

    test('a response that was too large to store is supplied', async () => {
      const { send, runs } = guarded({ store, limits: { responseBytes: 100 } }, () => new Response('x'.repeat(200)))
      await send('large')
      const page = await openKey('large')
      await page.getByRole('button', { name: 'Supply the result' }).click()
      await sign(page, 'From our own records')
      await page.getByLabel('Response body').fill('{"id":1}')
      await page.getByRole('button', { name: 'Settle as executed' }).click()
      await page.getByText('Settled as executed by Ana').waitFor()
      expect({ answer: (await send('large')).json, runs: runs.length }).toEqual({ answer: { id: 1 }, runs: 1 })
    })
  })

  test('markup in a key, a label and a reason stays text', async () => {
    const { gateway, pay } = await failingOnce()
    const markup = '<img/src=x/onerror=alert(1)>&#"'
    await pay(markup, markup)
    const page = await open(`${gateway.admin}/#token=${TOKEN}`)
    await page.getByRole('link', { name: markup }).click()
    await page.getByRole('button', { name: 'It was executed' }).click()
    await sign(page, markup)
    await page.getByLabel('Response body').fill('{}')
    await page.getByRole('button', { name: 'Settle as executed' }).click()
    await page.getByText('Settled as executed by Ana').waitFor()
    expect([
      await page.locator('main').getByText(markup, { exact: true }).count(),
      await page.locator('main img').count(),
    ]).toEqual([3, 0])
  })
}
