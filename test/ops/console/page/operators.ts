import { expect, test } from 'vitest'
import { idle, press, shop, sign } from '../../../support/console.js'

const MARIA = { name: 'María <b>', token: 'maria-has-this-token' }
const AUDITOR = { name: 'Auditor', token: 'the-auditor-has-this-one', readOnly: true }

const buttons = (page) => page.locator('main').getByRole('button').allInnerTexts()

export function operators() {
  test('an operator’s own token signs the verdict, and no name is asked for', async () => {
    const { visit, strand, info } = await shop({ admin: { operators: [MARIA] } })
    await strand(1)
    const page = await visit('tenant=shop&key=k1', MARIA)
    await press(page, 'It was executed')
    expect({
      inBar: await page.locator('#operator').innerText(),
      nameFields: await page.getByLabel('Your name').count(),
    }).toEqual({ inBar: MARIA.name, nameFields: 0 })
    await page.getByLabel('Reason').fill('The bank shows it')
    await page.getByLabel('Status', { exact: true }).fill('204')
    await press(page, 'Settle as executed')
    await page.getByText(`Settled as executed by ${MARIA.name}`).waitFor()
    expect((await info('k1')).history.at(-1).by).toBe(MARIA.name)
  })

  test('a read-only token is offered nothing that would be refused', async () => {
    const { visit, strand, pay } = await shop({ admin: { operators: [AUDITOR] } })
    await strand(1)
    await pay('stray', { status: 404 })
    await pay('released', { status: 429 })
    const page = await visit('', AUDITOR)
    const offered = { boxes: await page.getByRole('checkbox').count(), list: await buttons(page) }
    for (const key of ['k1', 'stray', 'released', 'forgotten']) {
      await page.goto(`${page.url().split('#')[0]}#tenant=shop&key=${key}`)
      await page.getByRole('heading', { name: key }).waitFor()
      await idle(page)
      offered[key] = await buttons(page)
    }
    expect(offered).toEqual({ boxes: 0, list: ['Filter'], k1: [], stray: [], released: [], forgotten: [] })
  })

  test('a key that a stray 404 completed is forced free, and one that was paid cannot be', async () => {
    const { visit, pay, runs } = await shop()
    await pay('k', { status: 404 })
    const page = await visit('tenant=shop&key=k')
    await press(page, 'Force free')
    await sign(page, 'The ingress answered')
    await press(page, 'Free the key')
    await page.getByText('Forced free by Ana, after a 404').waitFor()
    expect({ retry: (await pay('k', { status: 201 })).status, runs: runs.length }).toEqual({ retry: 201, runs: 2 })
    await page.reload()
    await page.getByText('Stored response').waitFor()
    expect(await buttons(page)).toEqual(['Erase the response and labels…'])
  })

  test('a forgotten key is marked as taken, starting from the search that did not find it', async () => {
    const { visit, pay, runs } = await shop()
    const page = await visit('search=forgotten')
    await press(page, 'Mark a key as taken')
    await page.getByRole('dialog').getByLabel('Tenant').fill(' shop ')
    await press(page, 'Look it up')
    await page.getByText('No such key', { exact: true }).waitFor()
    await press(page, 'Mark as taken…')
    await sign(page, 'The ledger has it')
    await page.getByRole('button', { name: 'Mark as taken', exact: true }).click()
    await page.getByText('Marked as taken by Ana').waitFor()
    expect({ retry: (await pay('forgotten', { status: 201 })).status, runs: runs.length }).toEqual({
      retry: 409,
      runs: 0,
    })
  })
}
