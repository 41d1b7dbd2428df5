import { expect, test } from 'vitest'
import { EXECUTED, HOUR, holdRequests, nextRefresh, press, shop, sign } from '../../../support/console.js'

/** The dialog that settles `k2` as executed, filled in. The list is the page before. */
async function readyToSettle() {
  const service = await shop()
  await service.strand(2)
  const page = await service.visit()
  await page.getByRole('link', { name: 'k2' }).click()
  await press(page, 'It was executed')
  await sign(page, 'The bank shows it')
  await page.getByLabel('Response body').fill('{"id":1}')
  return { ...service, page, dialog: page.getByRole('dialog'), notices: page.locator('#notices') }
}

export function dialogs() {
  test('a dialog names its key, and cannot be cancelled while it saves', async () => {
    const { page, dialog, notices } = await readyToSettle()
    expect(await dialog.locator('header').innerText()).toMatch(/k2\s+shop/)
    const save = await holdRequests(page, /resolve/)
    await press(page, 'Settle as executed')
    await save.arrived
    for (const _time of [1, 2, 3]) await page.keyboard.press('Escape')
    expect({
      isOpen: await dialog.isVisible(),
      mayCancel: await dialog.getByRole('button', { name: 'Cancel' }).isEnabled(),
    }).toEqual({ isOpen: true, mayCancel: false })
    save.release()
    await notices.getByText('k2 is settled as executed.').waitFor()
  })

  test('Back closes a dialog, and saves nothing', async () => {
    const { page, dialog, info } = await readyToSettle()
    await page.goBack()
    await page.getByText('2 shown').waitFor()
    expect({ isOpen: await dialog.isVisible(), state: (await info('k2')).state }).toEqual({
      isOpen: false,
      state: 'unknown',
    })
  })

  test.each([
    ['saved', () => {}, /k2 is settled as executed/],
    ['refused', (settle) => settle('k2', EXECUTED), /k2 Not saved.*Settled as executed by Luis/],
  ])('a verdict that is %s after Back says so, until that is dismissed', async (_name, meanwhile, words) => {
    const { page, notices, settle } = await readyToSettle()
    const save = await holdRequests(page, /resolve/)
    await press(page, 'Settle as executed')
    await save.arrived
    await page.goBack()
    await page.getByText('2 shown').waitFor()
    await meanwhile(settle)
    save.release()
    await page.getByText('1 shown').waitFor()
    for (const _time of [1, 2, 3]) await nextRefresh(page)
    expect(await notices.innerText()).toMatch(words)
  })

  test('a verdict whose answer is lost is not said to have failed', async () => {
    const { page, dialog, info } = await readyToSettle()
    await page.route(/resolve/, (route) => route.fetch().then(() => route.abort()))
    await press(page, 'Settle as executed')
    await dialog.getByText('It is not known whether this was saved').waitFor()
    expect((await info('k2')).state).toBe('completed')
  })

  test('erasing from a page that a verdict has made stale is refused, with who did what', async () => {
    const { visit, strand, settle, pay } = await shop()
    await strand(1)
    const page = await visit('tenant=shop&key=k1')
    await press(page, 'Erase the response')
    await sign(page, 'The customer asked')
    await settle('k1', EXECUTED)
    await nextRefresh(page)
    await page.getByRole('button', { name: 'Erase', exact: true }).click()
    await page.getByText(/Not saved.*Settled as executed by Luis.*The bank says so/).waitFor()
    expect((await pay('k1')).json).toEqual({ id: 'settled' })

    await press(page, 'Close')
    await press(page, 'Erase the response')
    await sign(page, 'The customer asked')
    await page.getByRole('button', { name: 'Erase', exact: true }).click()
    await page.getByText('Erased by Ana').waitFor()
  })

  test('a verdict on an attempt that is no longer the latest is refused, with who did what', async () => {
    const { page, settle, strand, clock, info } = await readyToSettle()
    clock.now += HOUR
    await settle('k2', { outcome: 'not-executed' })
    await strand(2)
    await press(page, 'Settle as executed')
    await page.getByText(/Not saved.*Settled as not executed by Luis/).waitFor()
    expect((await info('k2')).state).toBe('unknown')
  })
}
