import { expect, onTestFinished, test } from 'vitest'
import { until } from '../../../../harness/processes.js'
import { createOnce } from '../../../../src/index.js'
import { figure, HOUR, idle, nextRefresh, press, shop, shownKeys, sign } from '../../../support/console.js'
import { silent } from '../../../support/http.js'
import { LONG } from '../../../support/long.js'
import { failing, settled } from '../../../support/once.js'
import { checkoutOn } from '../../../support/shop-orders.js'

async function marketplace() {
  const service = await shop()
  const once = createOnce({ store: service.store, tenant: 'shop', logger: silent, sweepInterval: 5 })
  onTestFinished(() => void once.close())
  const reaches = (state, key = 'k') => until(`it is ${state}`, async () => (await service.info(key))?.state === state)
  return { ...service, ...checkoutOn(once), once, reaches }
}

const timeline = (page) =>
  page
    .locator('.timeline li')
    .evaluateAll((all) =>
      all.map((item) => [item.querySelector('b'), item.querySelector('.badge')].map((part) => part?.textContent)),
    )
    .then((items) => items.map((parts) => parts.filter(Boolean).join(': ')))

const buttons = (page) => page.locator('main').getByRole('button').allInnerTexts()

export function operations() {
  test('a waiting key is counted, and cancelled only after a choice, and its trail shows the undos', async () => {
    const { visit, checkout, effects, ids, reaches, clock } = await marketplace()
    await settled(checkout('k', {}))
    const page = await visit()
    await page.getByRole('link', { name: 'Show the waiting keys: 1' }).click()
    await page.getByText('at result').click()
    await page.locator('#meaning', { hasText: 'It waits for the signal “result” until' }).waitFor()
    await press(page, 'Cancel this key…')
    await sign(page, 'The buyer asked')
    await press(page, 'Cancel the key')
    await page.getByText('Choose below whether its steps are undone').waitFor()
    expect(effects).toEqual(['reserve', 'charge'])
    clock.now += HOUR
    await page.getByLabel('Undo its finished steps').check()
    await press(page, 'Cancel the key')
    await reaches('cancelled')
    await nextRefresh(page)
    expect({
      effects,
      timeline: await timeline(page),
      ids: await page.locator('.timeline .id').allInnerTexts(),
    }).toEqual({
      effects: ['reserve', 'charge', 'refund', 'release reserve_1'],
      timeline: [
        'First request',
        'Step reserve: undone',
        'Step charge: undone',
        'Wait result: called off',
        'Cancelled by Ana',
        'Paused',
        'Undo charge: done',
        'Undo reserve: done',
      ],
      ids: [ids.reserve, ids.charge, 'charge_2', ids.refund, ids['release reserve_1']],
    })
    expect(await buttons(page)).toEqual(['Erase the response and labels…'])
    await page.keyboard.press('Escape')
    await page.getByLabel('State').selectOption('Cancelled')
    await page.locator('tbody tr', { hasText: /cancelled\s*The buyer asked/ }).waitFor()
    expect(await figure(page, 'waiting')).toBe('0')
  })

  test('past its point of no return, a key can only be cancelled with no undo', LONG, async () => {
    const { visit, checkout, effects, hooks, reaches, info } = await marketplace()
    hooks.transfer = failing()
    await checkout.signal('k', 'result', 'paid')
    await settled(checkout('k', {}))
    const page = await visit('tenant=shop&key=k')
    await press(page, 'Cancel this key…')
    expect(await page.getByLabel(/Undo its finished steps.*"transfer" has started/).isDisabled()).toBe(true)
    await sign(page, 'Refunded by hand')
    await page.getByLabel('Undo nothing').check()
    await page.getByText('Its doubt is closed unsettled').waitFor()
    await press(page, 'Cancel the key')
    await page.getByText('It was cancelled (Refunded by hand). Nothing was undone.').waitFor()
    await reaches('cancelled')
    expect({ effects, cancel: (await info('k')).cancel.undoes, timeline: await timeline(page) }).toEqual({
      effects: ['reserve', 'charge', 'transfer'],
      cancel: false,
      timeline: expect.arrayContaining(['Wait result: done', 'Signal “result”', 'Step transfer: in doubt']),
    })
  })

  test('a new id is offered once the grace period has ended, and both ids stay in the trail', LONG, async () => {
    const { visit, checkout, hooks, ids, clock, reaches } = await marketplace()
    hooks.charge = failing()
    await settled(checkout('k', {}))
    const first = ids.charge
    hooks.charge = undefined
    const page = await visit('tenant=shop&key=k')
    await press(page, 'It was not executed')
    expect(await page.getByLabel('Use a new id').isVisible()).toBe(false)
    await page.keyboard.press('Escape')
    clock.now += HOUR
    await nextRefresh(page)
    await press(page, 'It was not executed')
    await sign(page, 'The provider remembers the failure')
    await page.getByLabel('Use a new id').check()
    await page.getByText('The step will run again, with a new id').waitFor()
    await press(page, 'Free the step')
    await reaches('waiting')
    await nextRefresh(page)
    expect(ids.charge).not.toBe(first)
    const facts = await page.locator('.step', { hasText: 'Step charge' }).locator('.fact').allTextContents()
    expect(facts).toEqual([`Id${ids.charge}`, `Former id${first}`, 'Referencecharge_3'])
  })

  test('many keys get a new id, and none of them by force', LONG, async () => {
    const { visit, strand, pay, clock, runs } = await shop()
    await strand(1, 'old')
    clock.now += HOUR
    await strand(1, 'new')
    const page = await visit()
    await page.getByLabel('Select all shown').check()
    await press(page, 'Not executed…')
    await sign(page, 'The provider remembers the failure')
    await page.getByLabel('Use a new id').check()
    await press(page, 'Preview')
    await page.getByText('Each gets a new id').waitFor()
    expect(await page.getByLabel('Force those').count()).toBe(0)
    await press(page, 'Free 1 key')
    await page.getByText('1 of 2 keys settled').waitFor()
    await pay('old1', { status: 201 })
    expect(new Set(runs).size).toBe(3)
  })

  test('a late signal is shown as money that may have arrived', LONG, async () => {
    const { visit, checkout, clock, reaches } = await marketplace()
    await settled(checkout('k', {}))
    clock.now += 73 * HOUR
    await reaches('cancelled')
    await checkout.signal('k', 'result', 'paid')
    const page = await visit('tenant=shop&key=k')
    expect(await page.locator('.callout.bad').innerText()).toMatch(/^Money may have arrived.*"result" came too late/)
    expect(await timeline(page)).toContain('Wait result: timed out')
  })

  test('a batch shows its counts, and its item leads to it', LONG, async () => {
    const { visit, once, clock, info } = await marketplace()
    const payout = once.define('payout', ({ fails }, { step }) => step('pay', fails ? failing() : () => 'paid'))
    const items = [0, 1, 2].map((index) => ({ key: `p${index}`, input: { fails: index === 1 } }))
    await settled(once.define('payroll', (_input, { each }) => each('all', payout, items))('june', {}))
    await until('the batch has looked', async () => {
      clock.now += 50
      const { counts } = (await info('june')).steps[0]
      return counts?.completed === 2 && counts.unknown === 1
    })
    const page = await visit('tenant=shop&key=p1')
    await page.getByRole('link', { name: 'june' }).click()
    await page.getByText('An item that is unknown must be settled first').waitFor()
    expect(await page.locator('.step', { hasText: 'Batch all' }).innerText()).toMatch(
      /3 items: (2 completed, 1 unknown|1 unknown, 2 completed)/,
    )
  })

  test('the open keys of one version are listed', LONG, async () => {
    const { visit, once, checkout } = await marketplace()
    await settled(checkout('old', {}))
    const second = once.define('checkout', (_cart, { sleep }) => sleep('cooling off', '1d'), { version: 2 })
    await settled(second('new', {}))
    const page = await visit('state=open')
    await press(page, 'Filter')
    await page.getByLabel('Operation').fill('checkout')
    const listed = async (version) => {
      await page.getByLabel('Version').fill(version)
      await page.keyboard.press('Enter')
      await idle(page)
      return shownKeys(page)
    }
    expect([await listed('1'), await listed('one')]).toEqual([['old'], []])
    await page.getByText('Write a whole number from 1').waitFor()
    expect(await listed('2')).toEqual(['new'])
    await page.getByRole('link', { name: 'new' }).click()
    await page.locator('dd', { hasText: 'checkout, version 2' }).waitFor()
  })
}
